"""Tables and a page from run folders. Free of torch."""
