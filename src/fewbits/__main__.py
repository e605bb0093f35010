from fewbits.cli import main

main()
