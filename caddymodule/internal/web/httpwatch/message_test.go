package httpwatch

import (
	"bytes"
	"encoding/json"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

func FuzzAValueOfAnyLengthComesBackWholeOnOneLine(f *testing.F) {
	for _, seed := range []string{"", "plain", "<a&b>", "a\n\r\"\\\x01", "€😀\u2028", "\xff\x00a"} {
		f.Add([]byte(seed), uint16(1))
		f.Add([]byte(seed), uint16(textBytes))
	}
	f.Fuzz(func(t *testing.T, unit []byte, times uint16) {
		value := bytes.Repeat(unit[:min(len(unit), 16)], int(times))
		var out bytes.Buffer
		require.NoError(t, writeUpdate(&out, header{}, watchproxy.Update{Items: []watchproxy.Item{{Key: []byte("k"), Value: value}}}, nil))
		require.Equal(t, out.Len()-1, bytes.IndexAny(out.Bytes(), "\r\n"))

		var got struct {
			Items []struct {
				Value  *string
				Binary []byte `json:"value_base64"`
			}
		}
		require.NoError(t, json.Unmarshal(out.Bytes(), &got))
		if item := got.Items[0]; utf8.Valid(value) {
			require.Equal(t, string(value), *item.Value)
		} else {
			require.Nil(t, item.Value)
			require.Equal(t, value, item.Binary)
		}
	})
}
