//! Links XGrammar's C++ library. It is a crate of its own so that a change to the bridge does not
//! compile the library again.
