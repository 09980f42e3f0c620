"""Whether training gives what it should: in low precision, and with other packages' classes."""
