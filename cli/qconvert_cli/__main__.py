from qconvert_cli.main import run

run()
