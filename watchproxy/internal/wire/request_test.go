package wire

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"
)

func marshalCreate(t testing.TB, c *pb.WatchCreateRequest) []byte {
	msg, err := proto.Marshal(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: c}})
	require.NoError(t, err)
	return msg
}

var usualCreate = &pb.WatchCreateRequest{
	Key: []byte("a"), RangeEnd: []byte("b"), StartRevision: math.MaxInt64, WatchId: -2,
	ProgressNotify: true, PrevKv: true, Fragment: true,
}

func TestUsualCreateDecodesWithoutAllocating(t *testing.T) {
	msg := marshalCreate(t, usualCreate)
	var (
		got Request
		err error
	)
	require.Zero(t, testing.AllocsPerRun(100, func() { got, err = Decode(msg) }))
	require.NoError(t, err)
	want := Create{Key: []byte("a"), End: []byte("b"), Start: math.MaxInt64, ID: -2, Flags: Notify | PrevKV | Fragment}
	require.Equal(t, Request{CreateWatch, want}, got)
}

func FuzzPlainCreateAgreesWithProtobuf(f *testing.F) {
	usual := marshalCreate(f, usualCreate)
	for n := range len(usual) + 1 {
		f.Add(usual[:n])
	}
	f.Add(marshalCreate(f, &pb.WatchCreateRequest{}))
	f.Add(marshalCreate(f, &pb.WatchCreateRequest{Filters: []pb.WatchCreateRequest_FilterType{pb.WatchCreateRequest_NODELETE}}))
	f.Add([]byte("\x0a\x09\x0a\x01a\x0a\x00\x30\x01\x30\x00")) // Fields that come twice.
	f.Add([]byte("\x0a\x02\x28\x01"))                          // A filter that is not packed.
	f.Add([]byte("\x0a\x03\x0a\x01a\x1a\x00"))                 // A create, overridden by a progress request.
	f.Fuzz(func(t *testing.T, msg []byte) {
		got, ok := decodePlainCreate(msg)
		if !ok {
			return
		}
		want, err := decodeAnyRequest(msg)
		require.NoError(t, err)
		require.Equal(t, CreateWatch, want.Kind)
		require.Equal(t, string(want.Key), string(got.Key))
		require.Equal(t, string(want.End), string(got.End))
		want.Key, want.End = got.Key, got.End
		require.Equal(t, want.Create, got)
	})
}
