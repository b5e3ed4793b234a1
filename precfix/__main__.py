from precfix.cli import main

main()
