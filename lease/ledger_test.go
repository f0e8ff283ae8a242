package lease

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"
)

func TestOwnerKeysOfFormat1AreWrittenAsBefore(t *testing.T) {
	const stored = `{"format":1,"owner":"host/ABCD2345","expired":true}`
	written, err := json.Marshal(ownerValue{ownerFormat, "host/ABCD2345", true})
	require.NoError(t, err)
	require.Equal(t, stored, string(written))
	require.Equal(t, "/_etcd/leases/00000000000000ff", ownerKey(255))
}

func TestOnlyAKeyThatIsAttachedToItsOwnLeaseMarksItAsExpired(t *testing.T) {
	key, forged := []byte(ownerKey(255)), []byte(`{"format":1,"owner":"mallory","expired":true}`)
	require.True(t, expired(&mvccpb.KeyValue{Key: key, Lease: 255}))
	require.False(t, expired(&mvccpb.KeyValue{Key: key, Value: forged}))
	require.False(t, expired(&mvccpb.KeyValue{Key: key, Value: forged, Lease: 254}))
}
