"""Writers of small generated trees in the layouts of the published data sets.

The images are generated. The folders, file names and side files follow the public document that
each module names, not what our readers expect. Each writer returns what is true of its tree.
"""
