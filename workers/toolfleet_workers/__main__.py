from toolfleet_workers.cli import main

main()
