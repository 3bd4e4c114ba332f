from kernelgym.cli.app import main

main()
