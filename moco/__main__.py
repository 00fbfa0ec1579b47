from moco.cli import main

raise SystemExit(main())
