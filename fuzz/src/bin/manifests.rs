#![no_main]

rouse_fuzz::fuzz!(MANIFESTS);
