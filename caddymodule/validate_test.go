package caddymodule

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestValidateTouchesNeitherNetworkNorDisk(t *testing.T) {
	home := t.TempDir()
	t.Setenv("XDG_DATA_HOME", home)
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	defer listener.Close()

	config, err := adapt(fmt.Sprintf(`{
		etcd {
			endpoints %s
			tls {
				ca %s/missing.pem
			}
		}
		etcd local {
			embedded
		}
	}
	http://:2379 {
		etcd_proxy
	}`, listener.Addr(), home))
	require.NoError(t, err)
	require.NoError(t, validate(config))

	require.NoDirExists(t, filepath.Join(home, "caddy", "etcd"))
	require.NoError(t, listener.SetDeadline(time.Now().Add(50*time.Millisecond)))
	_, err = listener.Accept()
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	require.Empty(t, runningClusters())
}

// wholeCaddyfile finds the examples that start with global options.
var wholeCaddyfile = regexp.MustCompile("(?s)```caddyfile\n(\\{\n.*?)```")

func TestEveryCaddyfileInTheManualAdapts(t *testing.T) {
	pages, err := filepath.Glob("../docs/*.md")
	require.NoError(t, err)
	examples := map[string]string{"Caddyfile.example": read(t, "../Caddyfile.example")}
	for _, page := range append(pages, "../README.md") {
		for i, match := range wholeCaddyfile.FindAllStringSubmatch(read(t, page), -1) {
			examples[fmt.Sprintf("%s, example %d", page, i+1)] = match[1]
		}
	}
	for name, text := range examples {
		_, err := adapt(text)
		require.NoError(t, err, name)
	}
}
