from senet_gluon.cli import main

main()
