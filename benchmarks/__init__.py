"""Speed, growth and capacity, measured on real servers."""
