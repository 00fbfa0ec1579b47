from moco.commands.main import main

raise SystemExit(main())
