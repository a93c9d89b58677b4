"""The formats of the doors, from the server's side: their requests are read, and replies written.

The dialects do the reverse. The mock upstream writes its replies with these writers too.
"""
