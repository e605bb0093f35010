labelled("d699c073d5b4a",{});
