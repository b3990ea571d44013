"""Ports for programs that cannot be told to choose their own."""

import socket


def reserved_port():
    """Returns a free port that the system gives to no other program for about a minute.

    A port that is merely closed can go to another test before the program has started. This one is
    left in TIME_WAIT, where only a server that asks for it by number gets it.
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()):
            server.accept()[0].close()  # The side that closes first is the one that waits.
        return server.getsockname()[1]
