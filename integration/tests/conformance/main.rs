//! What every back end must do alike.

mod basics;
