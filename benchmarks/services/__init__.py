"""The applications that the service rows run, each in a server process of its own."""
