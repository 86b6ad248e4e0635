from clique_daemon._main import main

main()
