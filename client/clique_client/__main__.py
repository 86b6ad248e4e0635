"""`python -m clique_client` is the `clique` command."""

from clique_client._cli import main

if __name__ == "__main__":
    main()
