// Package console tests etcd_console's routes without a browser: who gets in, what each visitor is
// shown, where it can be mounted, and its limits. The page itself is tested in tests/interop.
package console
