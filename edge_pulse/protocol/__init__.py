"""The protocol, as state machines without IO.

The caller reports what happened (a connection, a message), passes the time and the randomness,
and carries out the actions that `poll` returns. docs/design/protocol.md has the wire format.
"""
