from sfda.cli import main

main()
