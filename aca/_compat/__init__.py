"""Other libraries' names and conventions, and the files that users have stored.

torchdiffeq  odeint and its relatives
translation  from their arguments to a solve
conventions  where torchdiffeq's behaviour differs from that of `solve`
patch        putting our functions in the place of torchdiffeq's
torch_aca    the names of torch_ACA
stored       pickles under public names, and opening those of earlier releases
"""
