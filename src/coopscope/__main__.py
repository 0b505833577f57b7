from coopscope.cli.main import main

main()
