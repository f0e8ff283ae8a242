package gateway

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"
)

// nestedTxn is a put of value inside that many transactions.
func nestedTxn(levels int, value string) string {
	return strings.Repeat(`{"success":[{"request_txn":`, levels-1) +
		`{"success":[{"request_put":{"key":"YQ==","value":"` + value + `"}}]}` +
		strings.Repeat(`}]}`, levels-1)
}

func FuzzNestingAgreesWithEncodingJSON(f *testing.F) {
	for _, seed := range []string{`1`, `[[],[{}]]`, `{"[\"{":["\\",{"a":"]"}]}`, nestedTxn(3, "")} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		got := nesting(text)
		if !json.Valid(text) {
			return
		}
		tokens := json.NewDecoder(bytes.NewReader(text))
		tokens.UseNumber()
		depth, want := 0, 0
		for {
			token, err := tokens.Token()
			if errors.Is(err, io.EOF) {
				break
			}
			require.NoError(t, err)
			switch token {
			case json.Delim('{'), json.Delim('['):
				depth++
			case json.Delim('}'), json.Delim(']'):
				depth--
			}
			want = max(want, depth)
		}
		require.Equal(t, want, got)
	})
}

// A stream is decoded in a goroutine where a panic would end the process.
func FuzzDialectV1ReadsWhatItWrites(f *testing.F) {
	for _, seed := range []string{
		`null`, `{"ID":"7","ID":8}`, `{"success":[null]}`, nestedTxn(2, `MQ==\n`), nestedTxn(9, "MQ=="),
		`{"create_request":{"key":"YQ==","filters":["NOPUT",7,null]},"cancel_request":{}}`,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		for _, msg := range []proto.Message{&pb.WatchRequest{}, &pb.LeaseKeepAliveRequest{}, &pb.TxnRequest{}} {
			if newDecoderV1(bytes.NewReader(text)).Decode(msg) != nil {
				continue
			}
			written, err := marshalV1(msg)
			require.NoError(t, err)
			again := msg.ProtoReflect().New().Interface()
			require.NoError(t, newDecoderV1(bytes.NewReader(written)).Decode(again))
			require.True(t, proto.Equal(msg, again), "%s", written)
		}
	})
}

func TestDialectV1DoesNotCopyADeepRequestAtEachLevel(t *testing.T) {
	const levels = 200
	text := nestedTxn(levels, strings.Repeat("AAAA", 64<<10))
	var before, after runtime.MemStats
	txn := &pb.TxnRequest{}
	runtime.ReadMemStats(&before)
	require.NoError(t, newDecoderV1(strings.NewReader(text)).Decode(txn))
	runtime.ReadMemStats(&after)
	require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(20*len(text)))

	for range levels - 1 {
		txn = txn.Success[0].GetRequestTxn()
	}
	require.Len(t, txn.Success[0].GetRequestPut().Value, 3*64<<10)
}
