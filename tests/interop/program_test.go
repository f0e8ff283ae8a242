//go:build interop

package interop

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

const installHint = "run .ci/install-interop as root"

// program returns the path of "etcd-3.4", "etcdctl-3.4", "kube-apiserver", "coredns",
// Debian's "python3", or any program on PATH, such as "chromium". A missing one fails the
// test: a skip would let CI pass without having checked anything.
func program(t *testing.T, name string) string {
	t.Helper()
	file := name
	switch name {
	case "etcd-3.4":
		file = installed(t, "etcd-3.4/usr/bin/etcd")
	case "etcdctl-3.4":
		file = installed(t, "etcd-3.4/usr/bin/etcdctl")
	case "kube-apiserver":
		file = installed(t, "kubernetes/bin/kube-apiserver")
	case "coredns":
		file = installed(t, "coredns/bin/coredns")
	case "python3":
		// Another Python on PATH would not see Debian's modules.
		file = "/usr/bin/python3"
	}
	path, err := exec.LookPath(file)
	require.NoError(t, err, "%s is missing; %s", name, installHint)
	return path
}

// installed returns the path of something that .ci/install-interop put in its
// own directory.
func installed(t *testing.T, name string) string {
	t.Helper()
	cache := os.Getenv("XDG_CACHE_HOME")
	if cache == "" {
		home, err := os.UserHomeDir()
		require.NoError(t, err)
		cache = filepath.Join(home, ".cache")
	}
	path := filepath.Join(cache, "caddy-etcd", "interop", name)
	_, err := os.Stat(path)
	require.NoError(t, err, "%s is missing; %s", name, installHint)
	return path
}
