labelled("d7d19ef827d70",{"0":"=cats, \ud55c","1":"mats"});
