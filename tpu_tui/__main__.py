from tpu_tui.loading import bulk_import


def main() -> None:
    with bulk_import():
        from tpu_tui.cli import main as cli
    cli.main()


if __name__ == "__main__":
    main()
