from mechmask.commands import main

raise SystemExit(main())
