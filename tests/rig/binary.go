package rig

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
)

var builds = map[string]func() (string, error){
	"caddy":      buildOnce("caddy", "./xcaddy"),
	"benchcaddy": buildOnce("benchcaddy", "./tests/bench/benchcaddy"),
	"released":   sync.OnceValues(buildReleased),
	"etcd":       buildOnce("etcd", "go.etcd.io/etcd/server/v3"),
	"etcdctl":    buildOnce("etcdctl", "go.etcd.io/etcd/etcdctl/v3"),
	"etcdutl":    buildOnce("etcdutl", "go.etcd.io/etcd/etcdutl/v3"),
}

// Binary returns the path of "caddy", "etcd", "etcdctl" or "etcdutl", built
// from this checkout and its go.mod; of "benchcaddy", a Caddy that keeps a mutex
// profile; or of "released", the Caddy of the last release.
// A test that asks for "released" is skipped if git has no history of it.
// The variable CADDY_ETCD_TEST_<NAME> names a program to use instead.
func Binary(tb TB, name string) string {
	tb.Helper()
	skipIfShort(tb)
	build, ok := builds[name]
	if !ok {
		tb.Fatalf("no program is called %q; use caddy, benchcaddy, released, etcd, etcdctl or etcdutl", name)
	}
	if path := os.Getenv("CADDY_ETCD_TEST_" + strings.ToUpper(name)); path != "" {
		return path
	}
	path, err := build()
	if t, isTest := tb.(testing.TB); isTest && errors.Is(err, errNoHistory) {
		t.Skip(err)
	}
	if err != nil {
		tb.Fatalf("building %s: %v", name, err)
	}
	return path
}

// Root returns the top directory of the checkout.
func Root(tb TB) string {
	tb.Helper()
	root, err := findRoot()
	if err != nil {
		tb.Fatalf("%v", err)
	}
	return root
}

// findRoot looks for the main package and not for go.mod, which nested modules
// have too.
var findRoot = sync.OnceValues(func() (string, error) {
	start, err := os.Getwd()
	if err != nil {
		return "", err
	}
	for dir := start; ; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "xcaddy", "main.go")); err == nil {
			return dir, nil
		}
		if dir == filepath.Dir(dir) {
			return "", fmt.Errorf("%s is not inside a caddy-etcd checkout", start)
		}
	}
})

func buildOnce(name, pkg string) func() (string, error) {
	return sync.OnceValues(func() (string, error) { return build(name, pkg) })
}

func build(name, pkg string) (path string, err error) {
	root, err := findRoot()
	if err != nil {
		return "", err
	}
	dependOnSources(root)

	sum := sha256.Sum256([]byte(root))
	dir := filepath.Join(cacheDir(), fmt.Sprintf("%x", sum[:8]))
	path = filepath.Join(dir, name)
	lock, err := lockFile(path+".lock", syscall.LOCK_EX)
	if err != nil {
		return "", err
	}
	defer func() { err = errors.Join(err, lock.Close()) }()

	built := path + ".built"
	cmd := exec.Command("go", "build", "-o", built, pkg)
	cmd.Dir = root
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("%w\n%s", err, out)
	}
	return path, publish(built, path)
}

// publish points path at the built file in one step. The go command unlinks
// and rewrites its output, so nobody may run that file by its own name.
func publish(built, path string) error {
	fresh, err := os.Stat(built)
	if err != nil {
		return err
	}
	if current, err := os.Stat(path); err == nil && os.SameFile(fresh, current) {
		return nil
	}
	next := path + ".next"
	if err := os.RemoveAll(next); err != nil {
		return err
	}
	if err := os.Link(built, next); err != nil {
		return err
	}
	return os.Rename(next, path)
}

// dependOnSources lists the checkout's directories. A test does not import the
// code that it runs in a child, so without this "go test" would replay a cached
// pass after that code changed. It only tracks the test's own module: run a
// nested one with -count=1.
func dependOnSources(root string) {
	// A directory that cannot be listed holds nothing that was built.
	_ = filepath.WalkDir(root, func(path string, d fs.DirEntry, err error) error {
		if err == nil && d.IsDir() && path != root && strings.HasPrefix(d.Name(), ".") {
			return fs.SkipDir
		}
		return nil
	})
}
