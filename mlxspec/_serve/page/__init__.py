"""The page that a browser gets at the server's address, and the routes that only it calls."""
