"""Each command and query, and who may use it. The broker, the command line, the API and the console all call these."""
