package caddymodule

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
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
