"""One adapter for each test framework: it parses list entries, discovers tests, launches them and parses results."""
