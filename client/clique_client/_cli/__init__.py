"""The `clique` command. Modules here import CuPy, Rich and ZeroMQ only where they use them."""


def main() -> None:
    """Run the command named on the command line, and exit with its status."""
    from clique_client._cli.app import run_app

    run_app()
