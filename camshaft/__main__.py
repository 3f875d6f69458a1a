from camshaft.frontend.cli import main

main(prog_name="camshaft")
