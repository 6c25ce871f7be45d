from mechmask.cli import main

raise SystemExit(main())
