package rig

import (
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/coreos/go-semver/semver"
)

// EtcdRelease returns the path of an older etcd, such as "3.5", built from its
// module under tests/etcd.
func EtcdRelease(tb TB, release string) string {
	tb.Helper()
	return Tool(tb, "tests/etcd/"+release, "go.etcd.io/etcd/server/v3")
}

// Tool builds a tool of the module in one of the checkout's directories, and returns its path.
func Tool(tb TB, dir, name string) string {
	tb.Helper()
	skipIfShort(tb)
	// With -n, the go command builds the tool into its cache and prints the path.
	cmd := exec.Command("go", "tool", "-n", name)
	cmd.Dir = filepath.Join(Root(tb), dir)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	path, err := cmd.Output()
	if err != nil {
		tb.Fatalf("building %s in %s: %v\n%s", name, dir, err, &stderr)
	}
	return strings.TrimSpace(string(path))
}

var etcdVersionLine = regexp.MustCompile(`etcd Version: (\d+\.\d+)\.`)

// EtcdBefore reports whether Binary(tb, "etcd") is older than a release, such as
// version.V3_6.
func EtcdBefore(tb TB, release semver.Version) bool {
	tb.Helper()
	out, err := exec.Command(Binary(tb, "etcd"), "--version").Output()
	found := etcdVersionLine.FindSubmatch(out)
	if err != nil || found == nil {
		tb.Fatalf("etcd --version printed %q, error %v", out, err)
	}
	return semver.New(string(found[1]) + ".0").LessThan(release)
}
