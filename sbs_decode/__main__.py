from sbs_decode.cli import main

raise SystemExit(main())
