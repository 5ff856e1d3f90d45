from streamrun.cli.main import main

main()
