from specserve_cli.main import main

main()
