"""Users' data as it comes, and the encoding that turns it into what a network reads."""
