package member

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestCompactionIsHourlyUnlessTurnedOff(t *testing.T) {
	usual, err := Config{Name: "only"}.forEtcd("data", "socket", Bootstrap{})
	require.NoError(t, err)
	require.Equal(t, "periodic", usual.AutoCompactionMode)
	require.Equal(t, "1h0m0s", usual.AutoCompactionRetention)

	off, err := Config{Name: "only", Compaction: -1}.forEtcd("data", "socket", Bootstrap{})
	require.NoError(t, err)
	require.Contains(t, []string{"", "0"}, off.AutoCompactionRetention)
}

func TestAHostNameIsAdvertisedAndAllAddressesAreBound(t *testing.T) {
	listen, advertise, err := urlsOf("https://node.test:2380")
	require.NoError(t, err)
	require.Equal(t, "https://0.0.0.0:2380", listen[0].String())
	require.Equal(t, "https://node.test:2380", advertise[0].String())
}
