"""One module for each area, with a list `PROBLEMS` of `bench.cases.Problem`.

Import fastreg and the peers inside the functions that use them: every contestant's process, in
whichever environment it runs, imports the module.
"""
