labelled("d140a7debb8c4",{});
