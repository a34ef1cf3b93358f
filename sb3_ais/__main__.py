from sb3_ais.cli import main

if __name__ == "__main__":
    main()
