from cwbench.cli import main

main()
