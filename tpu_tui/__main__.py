from tpu_tui.cli.main import main

main()
