// Package interop tests the plugin with other projects' programs. Install them
// with .ci/install-interop, then run:
//
//	go test -tags interop ./tests/interop
package interop
