package wire

import (
	"bytes"
	"encoding/binary"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// written returns the messages that a client would receive.
func written(t require.TestingT, origin upstream.Origin, entries []Entry) (messages [][]byte) {
	var out bytes.Buffer
	require.NoError(t, Write(&out, origin, entries))
	for out.Len() > 0 {
		prefix := out.Next(5)
		require.Zero(t, prefix[0])
		messages = append(messages, out.Next(int(binary.BigEndian.Uint32(prefix[1:]))))
	}
	return messages
}

func received(t require.TestingT, entries []Entry) (responses []*pb.WatchResponse) {
	for _, msg := range written(t, upstream.Origin{}, entries) {
		resp := new(pb.WatchResponse)
		require.NoError(t, proto.Unmarshal(msg, resp))
		responses = append(responses, resp)
	}
	return responses
}

func marshal(t require.TestingT, m proto.Message) []byte {
	b, err := proto.Marshal(m)
	require.NoError(t, err)
	return b
}

func TestResponsesAreEncodedAsProtobufWould(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		origin := upstream.Origin{
			Cluster: rapid.Uint64().Draw(t, "cluster"), Member: rapid.Uint64().Draw(t, "member"), Term: rapid.Uint64().Draw(t, "term"),
		}
		id, rev := rapid.Int64().Draw(t, "id"), rapid.Int64Range(1, math.MaxInt64).Draw(t, "rev")
		why, namespace := rapid.String().Draw(t, "why"), rapid.SliceOfN(rapid.Byte(), 0, 200).Draw(t, "namespace")
		// row returns a key as its watcher sees it, and as it is stored.
		row := func() (*mvccpb.KeyValue, []byte) {
			kv := &mvccpb.KeyValue{
				Key: rapid.SliceOfN(rapid.Byte(), 1, 200).Draw(t, "key"), ModRevision: rev, Lease: rapid.Int64().Draw(t, "lease"),
				Value: make([]byte, rapid.IntRange(0, 70_000).Draw(t, "size")),
			}
			stored := proto.CloneOf(kv)
			stored.Key = slices.Concat(namespace, kv.Key)
			return kv, marshal(t, stored)
		}
		var events []*mvccpb.Event
		revision := new(Revision)
		for range rapid.IntRange(1, 4).Draw(t, "events") {
			ev, change := new(mvccpb.Event), mirror.Change{Rev: rev, Deleted: rapid.Bool().Draw(t, "deleted")}
			if ev.Kv, change.Row = row(); change.Deleted {
				ev.Type = mvccpb.Event_DELETE
			}
			var previous []byte
			if rapid.Bool().Draw(t, "previous") {
				ev.PrevKv, previous = row()
			}
			events, revision.changes, revision.previous = append(events, ev), append(revision.changes, change), append(revision.previous, previous)
		}

		header := func(rev int64) *pb.ResponseHeader {
			return &pb.ResponseHeader{ClusterId: origin.Cluster, MemberId: origin.Member, RaftTerm: origin.Term, Revision: rev}
		}
		var (
			entries []Entry
			want    [][]byte
		)
		add := func(p *Payload, resp *pb.WatchResponse) {
			resp.WatchId = id
			entries, want = append(entries, Entry{ID: id, Payload: p}), append(want, marshal(t, resp))
		}
		add(Created(rev), &pb.WatchResponse{Header: header(rev), Created: true})
		add(revision.Payload([]Run{{0, len(events)}}, View{PrevKV, len(namespace)}), &pb.WatchResponse{Header: header(rev), Events: events})
		add(Progress(rev), &pb.WatchResponse{Header: header(rev)})
		add(Canceled(rev), &pb.WatchResponse{Header: header(rev), Canceled: true})
		add(Refused(rev, why), &pb.WatchResponse{Header: header(rev), Created: true, Canceled: true, CancelReason: why})
		add(Compacted(rev, why), &pb.WatchResponse{Header: header(0), Canceled: true, CompactRevision: rev, CancelReason: why})
		require.Equal(t, want, written(t, origin, entries))
	})
}

func TestOnlyFragmentsSplitARevision(t *testing.T) {
	const kb = 1 << 10
	revision := func(id, rev int64, fragment bool, sizes ...int) Entry {
		var changes []mirror.Change
		for _, size := range sizes {
			row := marshal(t, &mvccpb.KeyValue{Key: []byte("k"), ModRevision: rev, Value: make([]byte, size)})
			changes = append(changes, mirror.Change{Rev: rev, Row: row})
		}
		var view View
		if fragment {
			view.Flags = Fragment
		}
		return Entry{ID: id, Payload: NewRevision(changes).Payload([]Run{{0, len(changes)}}, view)}
	}
	type shape struct {
		id, rev  int64
		events   int
		fragment bool
	}
	var got []shape
	for _, resp := range received(t, []Entry{
		revision(1, 2, false, 400*kb), revision(1, 3, false, 200*kb, 200*kb), revision(1, 4, false, 100*kb, 300*kb),
		revision(2, 4, false, 1), revision(2, 5, false, 2000*kb, 2000*kb),
		revision(3, 5, true, 1), revision(3, 6, true, 900*kb, 900*kb, 900*kb, 3000*kb, 1), revision(3, 7, true, 3000*kb),
	}) {
		got = append(got, shape{resp.WatchId, resp.Header.Revision, len(resp.Events), resp.Fragment})
	}
	require.Equal(t, []shape{
		{1, 3, 3, false}, {1, 4, 2, false},
		{2, 4, 1, false}, {2, 5, 2, false},
		{3, 5, 1, false}, {3, 6, 2, true}, {3, 6, 1, true}, {3, 6, 1, true}, {3, 6, 1, false}, {3, 7, 1, false},
	}, got)
}
