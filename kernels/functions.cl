// Functions that elementwise snippets call.
